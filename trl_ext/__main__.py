from trl_ext.cli.main import main

main()
