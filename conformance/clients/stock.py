"""Drives the stock Python client: python stock.py WRITE_URL READ_URL"""

import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

from durable_streams import DurableStream, stream


def take(items: Iterator[object], count: int) -> list[object]:
    return list(islice(items, count))


def follow_json(write_url: str, read_url: str) -> None:
    messages = [{"n": n, "text": "é\n€"} for n in range(50)]
    with (
        DurableStream.create(write_url, content_type="application/json") as writer,
        ThreadPoolExecutor() as pool,
        stream(read_url, offset="-1", live="sse") as sse,
    ):
        writer.append(messages[0])
        with stream(read_url, offset="-1", live="long-poll") as long_poll:
            readers = [
                pool.submit(take, response.iter_json(), len(messages))
                for response in (sse, long_poll)
            ]
            for message in messages[1:]:
                writer.append(message)
            for reader in readers:
                assert reader.result(timeout=60) == messages
    with stream(read_url, live=False) as catch_up:
        assert catch_up.read_json() == messages


def follow_text(write_url: str, read_url: str) -> None:
    with (
        DurableStream.create(write_url, content_type="text/plain") as writer,
        stream(read_url, offset="-1", live="sse") as sse,
    ):
        received = sse.iter_text()
        for part in ["Hello", " world", "two\n lines", "€"]:
            writer.append(part)
            assert next(received) == part


def main() -> None:
    write_base, read_base = sys.argv[1:]
    for follow in (follow_json, follow_text):
        path = f"/v1/stream/{follow.__name__}"
        follow(write_base + path, read_base + path)
    print("ok")


if __name__ == "__main__":
    main()
