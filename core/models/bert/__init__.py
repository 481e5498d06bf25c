"""BERT, RoBERTa and XLM-RoBERTa: encoders that give embeddings or, with a classifier, scores for reranking."""
