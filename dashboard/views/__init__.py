"""One script a page. Streamlit would run a folder named `pages` by its own rules, without app.py."""
