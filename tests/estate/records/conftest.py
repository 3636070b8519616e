import pytest

from santi_estate.integrity import custody
from santi_estate.integrity.store import Store
from santi_estate.storage.table import Table


@pytest.fixture
def store(tmp_path):
    custody.bootstrap_estate(tmp_path / "db", tmp_path / "sudo")
    with Store(tmp_path / "db") as opened:
        yield opened


@pytest.fixture
def count_rows(store, monkeypatch):
    """Run `read(txn)`, and return the number of rows that it decoded."""
    decoded_keys = []
    decode_row = Table._decode_row

    def record_row(table, key, value):
        decoded_keys.append(key)
        return decode_row(table, key, value)

    def count_decoded_rows(read):
        decoded_keys.clear()
        with store.read() as txn:
            read(txn)
        return len(decoded_keys)

    monkeypatch.setattr(Table, "_decode_row", record_row)
    return count_decoded_rows
