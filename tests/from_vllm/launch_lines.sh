# Launch lines in the manner of vLLM's docs and recipes. A comment says what each must come to:
# its settings, or a pattern of its refusal.

vllm serve Qwen/Qwen2.5-1.5B-Instruct  # {}
vllm serve NousResearch/Meta-Llama-3-8B-Instruct --dtype auto --api-key token-abc123  # {}
vllm serve --model facebook/opt-125m --host 0.0.0.0 --port 8080  # {host: 0.0.0.0, port: 8080}
vllm serve meta-llama/Llama-3.1-8B-Instruct --max-model-len 32k --gpu-memory-utilization 0.95 --enable-chunked-prefill --disable-log-requests --swap-space 16  # {max-model-len: 32000, gpu-memory-utilization: 0.95}
vllm serve meta-llama/Llama-3.1-70B-Instruct -tp 4 -pp 2 --distributed-executor-backend mp  # {tensor-parallel-size: 4, pipeline-parallel-size: 2, distributed-executor-backend: mp}
vllm serve meta-llama/Llama-3.1-8B-Instruct --enable-auto-tool-choice --tool-call-parser llama3_json --chat-template template.jinja  # {tool-call-parser: llama3_json, chat-template: template.jinja}
vllm serve mistralai/Mistral-7B-Instruct-v0.3 --trust_remote_code --enable_chunked_prefill --max_num_batched_tokens 1024  # {trust-remote-code: true, max-num-batched-tokens: 1024}
vllm serve Qwen/Qwen3-8B --reasoning-parser qwen3 --default-chat-template-kwargs '{"enable_thinking": false}'  # {reasoning-parser: qwen3, default-chat-template-kwargs: {enable_thinking: false}}
vllm serve deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B --enable-reasoning --reasoning-parser deepseek_r1  # {reasoning-parser: deepseek_r1}
vllm serve Qwen/Qwen3-8B --rope-scaling '{"rope_type":"yarn","factor":4.0,"original_max_position_embeddings":32768}' --max-model-len 131072  # {max-model-len: 131072, rope-scaling: {rope_type: yarn, factor: 4.0, original_max_position_embeddings: 32768}}
VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 vllm serve Qwen/Qwen3-8B --hf-overrides.max_position_embeddings 262144 --max-model-len 256K  # {max-model-len: 262144, hf-overrides: {max_position_embeddings: 262144}}
vllm serve Qwen/Qwen3-30B-A3B --tensor-parallel-size 8 --enable-expert-parallel --async-scheduling  # {tensor-parallel-size: 8, enable-expert-parallel: true}
vllm serve Qwen/Qwen3-30B-A3B -dp 4 -ep --api-server-count 4 --all2all-backend deepep_low_latency  # {data-parallel-size: 4, enable-expert-parallel: true}
vllm serve deepseek-ai/DeepSeek-V3 --trust-remote-code --data-parallel-size 8 --enable-expert-parallel --enable-ep-weight-filter --enable-dbo  # {trust-remote-code: true, data-parallel-size: 8, enable-expert-parallel: true}
vllm serve deepseek-ai/DeepSeek-V3 -tp 2 -dp 8 -ep --data-parallel-backend ray --no-enable-eplb --expert-placement-strategy linear  # {tensor-parallel-size: 2, data-parallel-size: 8, enable-expert-parallel: true, distributed-executor-backend: ray}
vllm serve deepseek-ai/DeepSeek-V3 -dp 8 -ep --enable-eplb --eplb-config '{"num_redundant_experts": 32}'  # balance the load; leave it out
vllm serve deepseek-ai/DeepSeek-V3 -dp 16 -ep --data-parallel-size-local 8 --data-parallel-rpc-port 13345  # several nodes .*distributed.executor.backend
vllm serve deepseek-ai/DeepSeek-V3 -dp 16 -ep --headless --data-parallel-start-rank 8  # [Rr]ay
vllm serve openai/gpt-oss-20b --tool-call-parser openai --enable-auto-tool-choice --no-enable-prefix-caching --max-cudagraph-capture-size 2048 --stream-interval 20  # {tool-call-parser: openai, enable-prefix-caching: false}
VLLM_USE_FLASHINFER_MOE_FP8=1 vllm serve meta-llama/Llama-3.3-70B-Instruct --kv-cache-dtype fp8 --compilation-config '{"pass_config":{"fuse_allreduce_rms":true}}'  # {kv-cache-dtype: fp8}
vllm serve meta-llama/Llama-3.2-1B -O3 -cc.cudagraph_mode=FULL_DECODE_ONLY --cudagraph-capture-sizes 1 2 4 8  # {}
vllm serve meta-llama/Llama-3.2-1B -q fp8 --enforce-eager --max-num-seqs=64  # {quantization: fp8, enforce-eager: true, max-num-seqs: 64}
vllm serve meta-llama/Llama-3.2-3B-Instruct --enable-lora --lora-modules sql-lora=adapter --max-lora-rank 64 --max-loras 4  # {enable-lora: true, lora-modules: [sql-lora=adapter], max-lora-rank: 64, max-loras: 4}
VLLM_ALLOW_RUNTIME_LORA_UPDATING=True vllm serve meta-llama/Llama-3.2-3B-Instruct --enable-lora --fully-sharded-loras --lora-dtype auto  # {enable-lora: true, enable-lora-routes: true}
vllm serve facebook/opt-6.7b --seed 42 --speculative_config '{"model": "facebook/opt-125m", "num_speculative_tokens": 5}'  # {seed: 42, speculative-config: {model: facebook/opt-125m, num_speculative_tokens: 5}}
vllm serve Qwen/Qwen3-8B --speculative-config.method ngram --speculative-config.num_speculative_tokens 4 -sc.prompt_lookup_max=3  # {speculative-config: {method: ngram, num_speculative_tokens: 4, prompt_lookup_max: 3}}
vllm serve facebook/opt-6.7b --speculative-model '[ngram]' --num-speculative-tokens 5 --ngram-prompt-lookup-max 4 --use-v2-block-manager  # {speculative-config: {method: ngram, num_speculative_tokens: 5, prompt_lookup_max: 4}}
vllm serve Qwen/Qwen3-VL-8B-Instruct --limit-mm-per-prompt.video 0 --mm-encoder-tp-mode data --mm-processor-cache-type shm  # {limit-mm-per-prompt: {video: 0}}
vllm serve Qwen/Qwen2.5-VL-7B-Instruct --limit-mm-per-prompt image=4,video=0 --allowed-media-domains upload.wikimedia.org github.com  # {limit-mm-per-prompt: {image: 4, video: 0}, allowed-media-domains: [upload.wikimedia.org, github.com]}
vllm serve Qwen/Qwen3.5-9B --language-model-only --reasoning-parser qwen3 --tool-call-parser qwen3_coder --enable-prefix-caching  # {limit-mm-per-prompt: {image: 0}, reasoning-parser: qwen3, tool-call-parser: qwen3_coder}
vllm serve intfloat/e5-mistral-7b-instruct --task embed  # {runner: pooling}
vllm serve Qwen/Qwen3-Embedding-0.6B --runner pooling --convert embed --dtype half  # {runner: pooling, dtype: half}
vllm serve --config config.yaml -tp 2  # {port: 6379, tensor-parallel-size: 2, served-model-name: [llama, gpt-4o], disable-uvicorn-access-log: true}
VLLM_CPU_KVCACHE_SPACE=40 VLLM_CPU_OMP_THREADS_BIND=0-29 vllm serve facebook/opt-125m --dtype=bfloat16 --block-size 128  # {kv-cache-memory-bytes: 42949672960, dtype: bfloat16, block-size: 128}
VLLM_LOGGING_LEVEL=DEBUG VLLM_API_KEY=secret vllm serve facebook/opt-125m --enable-log-requests --max-log-len 100  # {log-level: debug}
vllm serve google/gemma-3-4b-it --served-model-name gemma --disable-log-stats --disable-uvicorn-access-log --root-path /llm  # {served-model-name: [gemma], log-stats-interval: 0, disable-uvicorn-access-log: true, root-path: /llm}
vllm serve Qwen/Qwen2.5-7B-Instruct --allowed-origins '["*"]' --allowed-methods '["*"]' --enable-request-id-headers --enable-prompt-tokens-details  # {allowed-origins: ['["*"]']}
vllm serve Qwen/Qwen2.5-7B-Instruct --generation-config vllm --override-generation-config '{"temperature": 0.6}' --structured-outputs-config.backend guidance  # {generation-config: vllm, override-generation-config: {temperature: 0.6}}
vllm serve Qwen/Qwen2.5-7B-Instruct --tensor-parallel 2 --gpu-memory-util 0.8 --kv-cache-memory 12G --disable-custom-all-reduce  # {tensor-parallel-size: 2, gpu-memory-utilization: 0.8, kv-cache-memory-bytes: 12884901888}
vllm serve Qwen/Qwen3-8B --chat-template-content-format string --return-tokens-as-token-ids --enable-force-include-usage --allow-credentials --allowed-origins https://app.example  # {chat-template-content-format: string, return-tokens-as-token-ids: true, enable-force-include-usage: true, allow-credentials: true, allowed-origins: ['https://app.example']}
vllm serve Qwen/Qwen3-0.6B --max-model-len auto --attention-backend FLASHINFER --model-impl vllm --performance-mode throughput  # {model-impl: octavo}
vllm serve meta-llama/Llama-3.1-8B --load-format runai_streamer --download-dir models --hf-token hf_example --cpu-offload-gb 0 --quantization None  # {load-format: safetensors, download-dir: models}
vllm serve Qwen/Qwen3-8B --kv-offloading-size 16 --kv-offloading-backend native --disable-hybrid-kv-cache-manager  # {kv-offloading-size: 16}
vllm serve meta-llama/Llama-3.1-405B --tensor-parallel-size 8 --pipeline-parallel-size 2 --distributed-executor-backend ray  # {tensor-parallel-size: 8, pipeline-parallel-size: 2, distributed-executor-backend: ray}
vllm serve Qwen/Qwen3-0.6B --load-format dummy --skip-tokenizer-init --enable-chunked-prefill=True --long-prefill-token-threshold 2048 --max-num-queued-reqs 512  # {load-format: dummy, skip-tokenizer-init: true, max-open-sequences: 512}
vllm serve meta-llama/Llama-3.1-8B-Instruct --device cuda:63 --dtype float16  # GPU
