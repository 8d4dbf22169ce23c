"""The command line. `app` declares the commands, and each has a module that finds things out and then prints them."""

import signal
import sys


def main() -> None:
    """Runs the `relight` command."""
    # A signal becomes an exception, so that `check` ends its script and `convert` removes what it has half written.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    # A name in a checkpoint may have characters that the terminal's encoding lacks.
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")

    # Imported last, so that the handlers above cover the time that importing takes.
    from relight._cli.app import app

    app(prog_name="relight")
