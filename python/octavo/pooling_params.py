"""vLLM's path to `PoolingParams`."""

from octavo.core.pooling_params import PoolingParams as PoolingParams
