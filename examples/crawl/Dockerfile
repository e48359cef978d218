FROM localhost/tuplegrid:dev
COPY crawl.py serve.py ./
