"""Reports show results in a terminal, as Markdown, JUnit and HTML, and as charts. Nothing here needs a model."""
