"""What users do with a result: predict, decide, summarise and compare."""
