"""What a cell is: job specs, records, wire messages, the snapshot and statistics.

Nothing here touches a database except the `store` subpackage, which declares the tables and reads
them. Amounts are integers (millicores, bytes), so sums are exact.
"""
