"""The Streamlit dashboard. It draws what `engine.analysis` computes."""
