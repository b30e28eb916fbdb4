from specstop.cli.main import main

main()
