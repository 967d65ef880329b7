from facenym.cli.app import main

main()
