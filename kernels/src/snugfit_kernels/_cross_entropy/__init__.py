"""Cross-entropy with hard labels, in one pass over the logits."""
