"""Transfers' records, on their way to vLLM's log and its /metrics."""

from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

PHASES = ("claim", "wait", "read", "commit")
BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 60)


class Stats(KVConnectorStats):
    """`data["records"]` has one transfer record for each rank of each request."""

    @property
    def records(self) -> list[dict[str, Any]]:
        records: list[dict[str, Any]] = self.data.setdefault("records", [])
        return records

    def reset(self) -> None:
        self.records.clear()

    def is_empty(self) -> bool:
        return not self.records

    def aggregate(self, other: "Stats") -> "Stats":
        return Stats({"records": self.records + other.records})

    def reduce(self) -> dict[str, int | float]:
        good = [record for record in self.records if record["outcome"] == "ok"]
        seconds = sum(record["read_seconds"] for record in good)
        return {
            "Transfers": len(good),
            "Failed or cancelled": len(self.records) - len(good),
            "MB": round(sum(record["bytes"] for record in good) / 1e6, 1),
            "Mean read (ms)": round(1e3 * seconds / max(len(good), 1), 2),
        }


class Metrics(KVConnectorPromMetrics):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._transfers = self._counter_cls(
            name="vllm:kvtransfer_transfers",
            documentation="Reads of a prefill's KV blocks, for each rank, by how they ended.",
            labelnames=[*self._labelnames, "outcome"],
        )
        self._bytes = self._counter_cls(
            name="vllm:kvtransfer_bytes",
            documentation="Bytes read and confirmed, by what carried them.",
            labelnames=[*self._labelnames, "lane"],
        )
        self._seconds = self._histogram_cls(
            name="vllm:kvtransfer_duration_seconds",
            documentation="The time in each phase of a confirmed read.",
            labelnames=[*self._labelnames, "phase"],
            buckets=BUCKETS,
        )

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        engine = self.per_engine_labelvalues[engine_idx]
        for record in transfer_stats_data.get("records", ()):
            self._transfers.labels(*engine, record["outcome"]).inc()
            if record["outcome"] == "ok":
                self._bytes.labels(*engine, record["lane"]).inc(record["bytes"])
                for phase in PHASES:
                    self._seconds.labels(*engine, phase).observe(record[f"{phase}_seconds"])
