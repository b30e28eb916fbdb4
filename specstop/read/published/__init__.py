"""Models on the Hugging Face Hub or in its local cache, whose revisions are one run."""
