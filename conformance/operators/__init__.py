"""What the tester knows of each operator, by family. Every module here is imported, and registers its own."""
