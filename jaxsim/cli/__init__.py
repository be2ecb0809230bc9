"""The `jaxsim` command."""
