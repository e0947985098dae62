"""An example policy: saves files whenever they change, but processes only every third turn.

It is sent a line of JSON at the end of each turn, and answers with a line that says what to save.
"""

import json
import sys

processes_are_unsaved = False
for line in sys.stdin:
    turn = json.loads(line)
    processes_are_unsaved = processes_are_unsaved or bool(turn["processes"])
    if processes_are_unsaved and turn["turn"] % 3 == 0:
        processes_are_unsaved = False
        answer = "full"
    elif turn["paths"]:
        answer = "filesystem"
    else:
        answer = "none"
    print(answer, flush=True)
