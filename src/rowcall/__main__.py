from rowcall.cli import main

main()
