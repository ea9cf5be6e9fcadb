"""The web app. Gradio serves the page, its login and the API; the page itself is in static/."""
