from tuplegrid.cli import main

main()
