"""One module for each rule. A stage reads the records before it and returns its own."""
