"""Clean, dated rows out of whatever holds them: a file, a folder, a pattern, a dataset or a table in memory."""
