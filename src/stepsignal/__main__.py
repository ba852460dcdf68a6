from stepsignal.cli.main import main

raise SystemExit(main())
