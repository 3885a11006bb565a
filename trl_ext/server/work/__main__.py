"""Answer calls on standard input, in lines of JSON."""

import json
import logging
import os
import sys
import traceback
from typing import Any

from trl_ext.errors import InputError, logger
from trl_ext.redaction import redact, secrets_in_environment
from trl_ext.runs.files import to_json
from trl_ext.server.refusals import Refusal
from trl_ext.server.work import admission, forms, inspection, results

FUNCTIONS: list[Any] = [
    *(admission.admit, forms.form, inspection.check, inspection.preview),
    *(results.chat, results.push, results.report),
]


def serve() -> None:
    channel = os.fdopen(os.dup(sys.stdout.fileno()), "w", encoding="utf-8", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what libraries print must not get into the channel
    logger.setLevel(logging.ERROR)
    functions = {function.__name__: function for function in FUNCTIONS}

    def send(**message: Any) -> None:
        channel.write(to_json(message) + "\n")

    for line in sys.stdin:
        name, arguments = json.loads(line)
        secrets = [*secrets_in_environment(), *filter(None, [arguments.get("token")])]
        if name == "chat":
            arguments["write"] = lambda text: send(piece=text)
        try:
            send(result=functions[name](**arguments))
        except Refusal as refusal:
            send(refusal=[refusal.status, refusal.code, redact(refusal.message, secrets)])
        except (InputError, OSError) as error:
            send(refusal=[400, "invalid_config", redact(str(error), secrets)])
        except Exception as error:
            print(redact(traceback.format_exc(), secrets), file=sys.stderr)
            send(refusal=[500, "bug", f"{type(error).__name__}. The server's terminal has the traceback."])


serve()
