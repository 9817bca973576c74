"""The host's side of checkpoints that are copies of the variables, and of saved states.

A session takes a copy when its kernel cannot be forked. The kernel does all the pickling and unpickling, and
`_kernel/copying/__init__.py` tells that half of the story. The host only stores bytes, and never unpickles them.

A copy is a *manifest* and some *records*. A record is the pickle of variables that share objects. It travels in
*pieces* of up to 1 MiB, each identified by its digest.

Taking a copy (`Copies.take` in `copies.py`):

1. The host tells the kernel the digests of the pieces that it already has.
2. `exchange.take` calls the kernel until that has sent all the other pieces, and then the manifest.
3. The pieces go into the session's `PieceStore`, a temporary file that all its copies share.
4. The caller gets a `Copy`, which has the manifest and keeps its pieces from being deleted.

Restoring a copy (driven by `jupyter/_session/checkpoints.py`):

1. `Copy.prepare_restore` has the kernel kill the processes, and close the files, that are newer than the copy.
2. The caller restores the files from the journal, if the checkpoint covers them.
3. `Copy.restore` sends the manifest through `exchange.put`. The kernel answers with the records that it needs,
   which are those of the variables that have changed.
4. The host sends the pieces of those records. The kernel binds the variables, and reports what it could not undo.

`Copy.close` deletes the pieces that no other copy uses.

`saved_states.py` uses the same exchange for `save` and `load`, with one file in the place of the store.
"""

from langcode.jupyter._checkpoints.copied.copies import Copies, Copy, OpenFiles
from langcode.jupyter._checkpoints.copied.saved_states import left_out_of, load, save

__all__ = ["Copies", "Copy", "OpenFiles", "left_out_of", "load", "save"]
