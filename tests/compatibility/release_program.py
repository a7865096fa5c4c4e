"""This program uses a server as a user of the release would. The tests run it with that SDK.

Its arguments are a folder, a server's address, and then the addresses of some shards. It prints
what it read as JSON, and leaves pickled handles and a whole torch model in the folder.
"""

import asyncio
import json
import pickle
import sys
from pathlib import Path

import numpy as np
import torch

import hotrows
import hotrows.torch

folder, address, *shards = sys.argv[1:]
folder = Path(folder)
assert Path(hotrows.__file__).is_relative_to(folder), hotrows.__file__


def use_tables(db):
    items = db.create_table("items", dim=2, num_rows=4, optimizer=hotrows.SGD(lr=1))
    items.put([0, 1, 2, 3], [[1, 2], [3, 4], [5, 6], [7, 8]])
    items.update([1], [[1, 1]])
    words = db.load("words", np.eye(2, dtype=np.float32), keys=["cat", "dog"])
    words.delete(["cat"])
    try:
        words.lookup(["cat"], missing="error")
    except hotrows.Error as error:
        raised = type(error).__name__
    return {
        "lookup": items.lookup([1, 3]).rows.tolist(),
        "pool": items.pool([[0, 2]]).rows.tolist(),
        "search": items.search([[1, 0]], k=2).keys.tolist(),
        "scan": [array.tolist() for array in words.to_numpy()],
        "error": raised,
        "tables": sorted(db.tables()),
    }


async def read_with_asyncio():
    async with hotrows.aio.connect(address, timeout=60) as db:
        table = await db.table("items")
        return (await table.lookup([1])).rows.tolist(), table


db, cluster = hotrows.connect(address, timeout=60), hotrows.connect(shards, timeout=60)
results = {"server": use_tables(db), "shards": use_tables(cluster)}
results["asyncio"], asyncio_table = asyncio.run(read_with_asyncio())
doubler = db.load_model("doubler", folder / "doubler.onnx")
results["model"] = doubler.run({"input": np.ones((1, 1), np.float32)})["output"].tolist()

handles = {
    "table": db.table("items"),
    "sharded table": cluster.table("items"),
    "asyncio table": asyncio_table,
    "client with TLS": hotrows.connect(address, tls=True),
    "model": doubler,
}
(folder / "handles.pickle").write_bytes(pickle.dumps(handles))
with db.publish("first") as draft:
    draft.load("released", np.ones((1, 2), np.float32))
values = {
    "optimizer": hotrows.Adam(lr=0.5),
    "init": hotrows.Normal(std=2),
    "read op": hotrows.Lookup("items", [1]),
    "write op": hotrows.Lookup("items", [1]).backward([[1, 1]]),
    "rows": db.table("items").lookup([1]),
    "hits": db.table("items").search([[1, 0]], k=2),
    "table": db.table("items").info(),
    "model": doubler.info(),
    "outputs": doubler.run({"input": np.ones((1, 1), np.float32)}),
    "release": db.releases()[0],
}
(folder / "values.pickle").write_bytes(pickle.dumps(values))

layers = torch.nn.ModuleDict(
    {
        "embedding": hotrows.torch.Embedding(db.table("items")),
        "bag": hotrows.torch.EmbeddingBag(db.table("items"), mode="sum"),
    }
)
# A forward and a backward pass give the layers the state that they have in a real checkpoint.
layers["embedding"](torch.tensor([0])).sum().backward()
torch.save({"layers": layers, "optimizer": hotrows.torch.Optimizer(layers)}, folder / "model.pt")
print(json.dumps(results))
