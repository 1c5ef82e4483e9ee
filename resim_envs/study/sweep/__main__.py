"""The entry point of the job lines that `resim sweep --dry-run` prints."""

import sys

from resim_envs.study.sweep import main

if __name__ == "__main__":
    sys.exit(main())
