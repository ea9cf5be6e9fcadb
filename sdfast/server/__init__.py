"""The server: one queue of jobs, and the routes that lead to it. It needs neither the page nor Gradio."""
