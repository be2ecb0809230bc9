"""`python -m jaxsim`."""

from jaxsim.cli.main import main

main()
