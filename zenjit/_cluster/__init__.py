"""What runs on a Dask cluster. Importing this package does not import Dask."""
