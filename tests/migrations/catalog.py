"""A database's definitions, in a form that can be compared."""

from tests.cells import execute

TABLES = """
SELECT format('%s.%s %s %s %s %s', table_name, column_name, udt_name, is_nullable, is_identity,
              coalesce(column_default, generation_expression))
FROM information_schema.columns WHERE table_schema = 'cellsched'
UNION SELECT conname || pg_get_constraintdef(oid) FROM pg_constraint
      WHERE connamespace = 'cellsched'::regnamespace
UNION SELECT indexdef FROM pg_indexes WHERE schemaname = 'cellsched'
UNION SELECT format('%s %s %s', relname, relpersistence, reloptions) FROM pg_class
      WHERE relnamespace = 'cellsched'::regnamespace AND relkind IN ('r', 'S')
"""
FUNCTIONS = """
SELECT pg_get_functiondef(oid) FROM pg_proc WHERE pronamespace = 'cellsched'::regnamespace
UNION SELECT format('%s %s %s', udt_name, attribute_name, attribute_udt_name)
FROM information_schema.attributes WHERE udt_schema = 'cellsched'
"""


def describe_tables(url):
    return set(execute(url, TABLES))


def describe_functions(url):
    return set(execute(url, FUNCTIONS))
