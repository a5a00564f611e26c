"""Row keys and their store. Every later release must open the stored format, which is version 1.

Files:
- `rowcall-v1-NUMBER-CAPACITY-TOKEN.mdb` is a generation: an LMDB 0.9 data file, with LMDB's `-lock` file.
  The highest number is the newest, the capacity is in bytes, and the token is random. It is locked with
  `flock` for a write, and shared by a reader that cannot write the lock file.
- `rowcall-cache.lock` is locked with `flock` while generations are made, opened or deleted. It has 256 slots
  of 16 bytes: zeros, or the token of a generation that a thread is in, and a time.

Keys and values are MessagePack:
- A model id is the first 16 bytes of the SHA-256 of `[[fingerprint, namespace, grounds], [inputs, outputs]]`.
  Tensors are `[name, type]`, and grounds is `probed`, `declared` or `coupled`.
- A key is `[model id, shapes, input...]` if that takes at most 72 bytes, else `[model id, nil, its SHA-256]`.
- A value is `[shapes, output...]`, the byte `ce`, and the little-endian CRC-32 of the key and value so far.
- A revoked verdict is a row with no inputs under the model's `probed` id. Its two outputs are the reason,
  and `check` or `audit`.
- A model's label has the key `[model id]`, and the value `[text]` with its checksum.

`shapes` is the packed list of the tensors' shapes, with 1 on axis 0 for a row. A tensor of numbers is its
little-endian bytes, and a tensor of strings is its one string or the list of them. A JSON value is itself in
a key, and its text in an entry. A missing string is nil, but `""` in the key of an input that takes `""` as
missing too.
"""

from rowcall.cache.settings import Cache

__all__ = ["Cache"]
