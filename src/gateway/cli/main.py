"""The `gateway` command."""

import logging
import os
import sys
from collections.abc import Sequence

import uvloop

from gateway.cli import arguments, console
from gateway.core.errors import LoadError

log = logging.getLogger(__name__)


def main(argv: Sequence[str] | None = None) -> int:
    try:
        given = arguments.parse(sys.argv[1:] if argv is None else argv)
        console.start_logging(given.verbose)
        settings = arguments.settings_from(given)
        if given.command == "serve":
            from gateway.cli.serve import listen, serve
            from gateway.cli.state import state_directory

            key = os.environ.get("GATEWAY_API_KEY", "").strip() or None
            with listen(given.host, given.port, open_to_all=bool(key or given.no_auth)) as listener:
                uvloop.run(serve(settings, listener, key, state_directory(given.state), given.retention_days))
        else:
            from gateway.cli.check import check

            uvloop.run(check(settings, given.verify))
    except (LoadError, OSError) as error:
        log.debug("the cause", exc_info=error)
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
