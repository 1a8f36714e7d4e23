"""Shows results as text, Markdown, HTML, plots, JSON and tables. The analysis itself is in the packages below."""
