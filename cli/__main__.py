from cellsched.cli.main import main

main()
