"""vLLM's KV connector for kvtransfer. It is written against vLLM 0.32.

--kv-transfer-config '{"kv_connector": "KvTransferConnector",
    "kv_connector_module_path": "kvtransfer.vllm", "kv_role": "kv_producer"}'
"""

from ._connector import KvTransferConnector

__all__ = ["KvTransferConnector"]
