from pathlib import Path

Path("records.bin").write_bytes(bytes(range(200)) * 8)
