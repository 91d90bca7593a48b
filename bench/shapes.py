"""Weights of real models, as (K, N)."""

BERT = [(768, 768), (768, 3072)]
LLAMA_8B = [(4096, 4096), (4096, 6144), (4096, 14336), (14336, 4096)]
SMOLLM2 = [(576, 1536), (576, 49152)]
WEIGHTS = BERT + LLAMA_8B + SMOLLM2
