"""Records that TFDS cannot decode, which `max_bad_records` treats like a failing checksum."""

from dethost.arrays import Ints, Words
from dethost.sources.base import Source
from dethost.storage.shards import Damaged
from dethost.transform.columns import RowError
from dethost.transform.diagnosis import Diagnosis
from dethost.transform.forms import Raw, RecordForm
from dethost.transform.processors import Processor
from dethost.workers import stop_if_cancelled


class Undecodable:
    def __init__(self, source: Source, processor: Processor, allowed: int) -> None:
        self._source, self._processor = source, processor
        self._diagnosis: Diagnosis | None = None
        if allowed and isinstance(source.form, RecordForm):
            self._diagnosis = Diagnosis(source.form)
        self._found: dict[int, Damaged] = {}

    def marked(self, raw: Raw, indices: Ints, keys: Words) -> Raw | None:
        """Returns a failed read with `Damaged` for these records, or None if it has none."""
        if self._diagnosis is None:
            return None
        records, has_any = raw[0].copy(), False
        for row, record in enumerate(raw[0]):
            stop_if_cancelled()
            if isinstance(record, Damaged) or not self._diagnosis.is_damaged(record):
                continue
            # One that is never decoded does no harm. Its row must not depend on its neighbours.
            try:
                self._processor.run([records[row : row + 1]], keys[row : row + 1])
            except RowError as error:
                records[row], has_any = self._stand_in(int(indices[row]), error), True
        return [records] if has_any else None

    def _stand_in(self, index: int, error: RowError) -> Damaged:
        problem = str(error).rstrip(".")
        damaged = Damaged(f"The example at {self._source.describe(index)} is damaged: {problem}.")
        # The allowance counts distinct messages, and a record may fail in another way next time.
        return self._found.setdefault(index, damaged)
