from advmimo_cli.main import main

raise SystemExit(main())
