"""The Dash app and its Plotly figures. Installed as gpuflow.dashboards."""
