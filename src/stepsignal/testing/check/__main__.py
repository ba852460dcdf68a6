import sys

from stepsignal.testing.check.command import main

sys.exit(main())
