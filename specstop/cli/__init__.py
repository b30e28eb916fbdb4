"""The command line. No module here imports a numerical library until a command runs."""
