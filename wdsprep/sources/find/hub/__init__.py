"""`hf` sources: datasets on the Hugging Face Hub, and folders that `datasets` can load."""
