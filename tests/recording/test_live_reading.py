from smallfirst.recording.reader import read_latest
from smallfirst.recording.writer import writing
from tests.support.helpers import imported, simulated


def test_a_read_starts_again_when_a_writer_has_replaced_its_parts(tmp_path):
    path, readers = imported(tmp_path, simulated(10)).path, []

    def read(reader):
        if not readers:
            with writing(path) as writer:
                writer.replace("examples", list(writer.chunks("examples")))
        readers.append(reader)
        return len(reader.table("examples", ["id"]))

    assert (read_latest(path, read), len(readers)) == (10, 2)
