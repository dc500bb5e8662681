"""Reads images and labels from tables: file lists, Parquet, DataFrames and Hugging Face's."""
