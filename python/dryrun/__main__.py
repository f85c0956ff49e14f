from dryrun.cli import main

main()
