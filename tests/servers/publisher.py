"""Publishes to the emulator at PUBSUB_EMULATOR_HOST with Google's Python client.

It prints that address. It then answers each line of standard input, a JSON object with `topic`, `messages` and
`repeat_count`, with a line that holds the message IDs.
"""

import base64
import json
import os
import sys
from typing import Any

from google.cloud import pubsub_v1


def publish_messages(client: pubsub_v1.PublisherClient, request: dict[str, Any]) -> list[str]:
    """Publishes the messages of `request`, each in the JSON form of the REST API, and returns their IDs."""
    futures = [
        client.publish(
            request["topic"],
            base64.b64decode(message.get("data", "")),
            ordering_key=message.get("orderingKey", ""),
            **message.get("attributes", {}),
        )
        for message in request["messages"] * request["repeat_count"]
    ]
    return [future.result() for future in futures]


def main() -> None:
    # Without the variable the client would use googleapis.com, so a KeyError here is the right result.
    address = os.environ["PUBSUB_EMULATOR_HOST"]
    client = pubsub_v1.PublisherClient(
        pubsub_v1.types.BatchSettings(max_messages=1000),
        pubsub_v1.types.PublisherOptions(enable_message_ordering=True),
    )
    print(json.dumps(address), flush=True)
    for line in sys.stdin:
        print(json.dumps(publish_messages(client, json.loads(line))), flush=True)


main()
