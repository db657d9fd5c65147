checks:
  - name: database
    type: sql
    sql: { driver: postgres, host: 192.0.2.9, user: felis }
vips:
  - name: included
    prefix: 198.51.100.53
    checks: [database, { type: kafka }]
