from cubelet.cli import main

main()
