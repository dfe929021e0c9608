"""Worker-side code: builds one cell and runs one probe on it."""
