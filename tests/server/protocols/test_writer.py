import asyncio
import json

from core.server.protocols.writer import BodyWriter, LazyArray


def written(value, on_send=lambda: None):
    pieces = []

    async def send(message):
        on_send()
        pieces.append(message["body"])

    writer = BodyWriter(send)
    asyncio.run(writer.write(writer.encode(value), is_last=True))
    return json.loads(b"".join(pieces))


def test_lazy_arrays_read_as_lists_whatever_surrounds_them():
    def value(array):
        return {"\0": [array([]), "\0", array(["\0"])], "long": array(list(range(100_000))), "last": array([None])}

    assert written(value(LazyArray)) == value(list)


def test_items_are_rendered_no_faster_than_they_are_sent():
    rendered, at_each_send = [], []
    array = LazyArray(range(10_000), lambda item: rendered.append(item) or "a" * 1000)
    assert len(written(array, lambda: at_each_send.append(len(rendered)))) == 10_000
    assert max(after - before for before, after in zip([0, *at_each_send], at_each_send, strict=False)) < 200


def test_a_cached_array_renders_each_item_once_as_it_grows():
    items, rendered = [], []
    array = LazyArray(items, lambda item: rendered.append(item) or [item] * 100, cached=True)
    for count in (0, 1, 0, 1000, 3):
        items += range(len(items), len(items) + count)
        assert written(array) == [[item] * 100 for item in items]
    assert rendered == items
