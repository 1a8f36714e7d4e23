"""Embeds a collection, and finds each item's nearest neighbour with sentence-transformers' similarity."""

import torch
from sentence_transformers.util import cos_sim
from torch import nn

torch.cuda.set_per_process_memory_fraction(4.95 * 2**30 / torch.cuda.mem_get_info()[1])

encoder = nn.Sequential(nn.Linear(1024, 2048), nn.GELU(), nn.Linear(2048, 384)).cuda().eval()
with torch.inference_mode():
    embeddings = torch.cat([encoder(batch.cuda()) for batch in torch.randn(60_000, 1024).split(2000)])
    nearest = cos_sim(embeddings, embeddings).topk(2).indices[:, 1]
